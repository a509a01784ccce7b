# The planner under AddressSanitizer and UndefinedBehaviorSanitizer, instrumented for libFuzzer. It needs Clang.
set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -gline-tables-only")
add_compile_options(${sanitizers} -fsanitize=fuzzer-no-link -Wno-everything)
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_link_options(${sanitizers})
