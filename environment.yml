# All that builds headroom, with no root. docs/quick-start.md has the commands, and wheels are built with it too.
name: headroom
channels:
  - conda-forge
  - nodefaults
dependencies:
  # The oldest compiler and glibc that headroom supports, so that what they build runs on every later system.
  - gxx_linux-64=12
  - sysroot_linux-64=2.28
  - cmake>=3.22
  - ninja
  - pkg-config
  - cli11
  - eigen=3.4
  - fmt
  - libaio
  - libboost-headers
  - libcurl
  - libutf8proc
  - nlohmann_json
  - openssl
  - pcre2
  - xxhash
  - yaml-cpp
