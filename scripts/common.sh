# shellcheck shell=bash
# Sourced by the other scripts: where things are, and how missing ones are installed.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${HEADROOM_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/headroom}

# CUDA 13 needs a card from Turing (7.5) on and a driver from 580 on. PyTorch 2.10's wheel has CUDA 12, and the V100.
needs_cuda_12() {
  nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2>/dev/null |
    awk -F, '$1 + 0 > 0 && ($1 + 0 < 7.5 || $2 + 0 < 580) { found = 1 } END { exit !found }'
}
cuda=${HEADROOM_CUDA:-$(needs_cuda_12 && echo 12 || echo 13)}
venv=$cache/venv-cuda$cuda

say() { printf '\n== %s\n' "$*" >&2; }

# Installs whichever of these Debian packages are missing. Elsewhere, the build will name what it lacks.
need_system_packages() {
  command -v apt-get >/dev/null || return 0
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  ((EUID == 0)) || as_root=(sudo)
  say "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Installs scripts/requirements/NAME.txt into the shared environment, unless that was already done.
need_python_packages() {
  local wanted=$root/scripts/requirements/$1.txt installed=$venv/installed-$1.txt
  if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    python3 -c 'import ensurepip' 2>/dev/null || need_system_packages python3 python3-venv
    python3 -m venv --clear "$venv"
  fi
  cmp -s "$wanted" "$installed" && return 0
  say "Installing the Python packages in scripts/requirements/$1.txt into $venv"
  "$venv/bin/python" -m pip install --quiet --no-compile --requirement "$wanted"
  cp "$wanted" "$installed"
}
