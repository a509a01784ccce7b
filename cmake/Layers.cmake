# compile_in_batches(<target> <folder>...)
#
# Most of a source's compile time goes to its headers, so the sources under each of these folders are compiled as one
# file. A source belongs to the last folder that holds it. Private names must therefore differ within a batch.
function(compile_in_batches target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(folder IN LISTS ARGN)
    set(members ${sources})
    list(FILTER members INCLUDE REGEX "^${folder}/")
    string(MAKE_C_IDENTIFIER "${folder}" batch)
    if(members)
      set_source_files_properties(${members} PROPERTIES UNITY_GROUP ${batch})
    endif()
  endforeach()
endfunction()

# add_layer(<folder> [EXCLUDE <regex>] [BATCHES <subfolder>...] [USES <layer>...] [PUBLIC <library>...] [PRIVATE <library>...])
#
# Makes the library headroom_<folder>. Its include path holds a link to its own folder and, through USES, links to the
# layers below it, so an include that points the wrong way does not compile. Each subfolder in BATCHES is compiled as
# one file, and so is the rest.
function(add_layer folder)
  cmake_parse_arguments(layer "" "EXCLUDE" "BATCHES;USES;PUBLIC;PRIVATE" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" "${folder}/*.cpp")
  list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
  if(layer_EXCLUDE)
    list(FILTER sources EXCLUDE REGEX "${layer_EXCLUDE}")
  endif()

  set(include_root "${PROJECT_BINARY_DIR}/layers/${folder}")
  file(MAKE_DIRECTORY "${include_root}")
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${folder}" "${include_root}/${folder}" SYMBOLIC)

  list(TRANSFORM layer_USES PREPEND headroom_)
  add_library(headroom_${folder} STATIC ${sources})
  target_include_directories(headroom_${folder} PUBLIC "${include_root}")
  target_link_libraries(headroom_${folder} PUBLIC ${layer_USES} ${layer_PUBLIC} PRIVATE ${layer_PRIVATE})
  list(TRANSFORM layer_BATCHES PREPEND ${folder}/)
  compile_in_batches(headroom_${folder} ${folder} ${layer_BATCHES})
endfunction()
