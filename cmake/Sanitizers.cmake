# The planner under AddressSanitizer and UndefinedBehaviorSanitizer, instrumented for libFuzzer. It needs Clang.
set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -gline-tables-only")
add_compile_options(${sanitizers} -fsanitize=fuzzer-no-link -Wno-everything)
# No fuzzer reaches the stacks, the simulator or the search, and counting their edges would make them several times slower.
file(CONFIGURE OUTPUT not_fuzzed.txt CONTENT [[
src:*unity_planner_cxx*
src:*unity_planner_stacks_*
src:*unity_planner_advice_*
src:*unity_planner_calibration_*
src:*unity_unit_*
]])
add_compile_options(-fsanitize-coverage-ignorelist=${PROJECT_BINARY_DIR}/not_fuzzed.txt)
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_link_options(${sanitizers})
