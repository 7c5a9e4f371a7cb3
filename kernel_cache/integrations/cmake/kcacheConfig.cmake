# find_package(kcache) finds this file with -Dkcache_DIR="$(kcache --cmake-dir)", and under scikit-build-core by itself.

if(CMAKE_VERSION VERSION_LESS 3.20)
  set(kcache_FOUND FALSE)
  set(kcache_NOT_FOUND_MESSAGE "kcache needs CMake 3.20 or newer, for depfiles with every generator")
  return()
endif()

# This file lies in PREFIX/lib/pythonX.Y/site-packages/kernel_cache/integrations/cmake.
get_filename_component(_kcache_prefix "${CMAKE_CURRENT_LIST_DIR}/../../../../../.." ABSOLUTE)
find_program(KCACHE_EXECUTABLE kcache HINTS "${_kcache_prefix}/bin" NO_CMAKE_FIND_ROOT_PATH DOC "The kcache command")
unset(_kcache_prefix)
if(NOT KCACHE_EXECUTABLE)
  set(kcache_FOUND FALSE)
  set(kcache_NOT_FOUND_MESSAGE "the kcache command is not on PATH; set KCACHE_EXECUTABLE")
  return()
endif()

cmake_policy(PUSH)
cmake_policy(VERSION 3.20)

include("${CMAKE_CURRENT_LIST_DIR}/kcacheInherit.cmake")

# kcache_add_kernels(<target> [MANIFEST <file>] [OUT <dir>] [LINK <name>] [EMBED <name>] [INHERIT]
#                    [FLAGS <flag>...] [DEFINES <name[=value]>...] [INCLUDE_DIRS <dir>...] [DEPENDS <file|target>...])
#
# Builds a manifest's kernels into OUT as part of `all`. With EMBED, <target> is a static library that holds
# them, and whoever links it can include <name>.h. The target's property KCACHE_OUT is the folder.
function(kcache_add_kernels target)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "INHERIT" "MANIFEST;OUT;LINK;EMBED" "FLAGS;DEFINES;INCLUDE_DIRS;DEPENDS")
  list(REMOVE_ITEM ARG_KEYWORDS_MISSING_VALUES FLAGS DEFINES INCLUDE_DIRS DEPENDS) # a list may be empty
  if(ARG_UNPARSED_ARGUMENTS OR ARG_KEYWORDS_MISSING_VALUES)
    message(FATAL_ERROR "kcache_add_kernels: cannot use ${ARG_UNPARSED_ARGUMENTS} ${ARG_KEYWORDS_MISSING_VALUES}")
  endif()
  if(NOT DEFINED ARG_MANIFEST)
    set(ARG_MANIFEST kernels.toml)
  endif()
  if(NOT DEFINED ARG_OUT)
    set(ARG_OUT kernel_meta)
  endif()
  get_filename_component(manifest "${ARG_MANIFEST}" ABSOLUTE BASE_DIR "${CMAKE_CURRENT_SOURCE_DIR}")
  get_filename_component(out "${ARG_OUT}" ABSOLUTE BASE_DIR "${CMAKE_CURRENT_BINARY_DIR}")
  set(state "${CMAKE_CURRENT_BINARY_DIR}/CMakeFiles/${target}.kcache")

  # Two targets in one folder could replace each other's kernels.
  get_property(owner GLOBAL PROPERTY "kcache_owner_of_${out}")
  if(owner)
    message(FATAL_ERROR "kcache_add_kernels: ${owner} already writes to ${out}; give ${target} another OUT")
  endif()
  set_property(GLOBAL PROPERTY "kcache_owner_of_${out}" "${target}")

  # The kernels' compilers are the project's, unless the manifest names others.
  set(compilers)
  foreach(pair IN ITEMS "CC;C" "CXX;CXX" "CUDACXX;CUDA")
    list(GET pair 0 variable)
    list(GET pair 1 language)
    if(CMAKE_${language}_COMPILER)
      set(words "\"${CMAKE_${language}_COMPILER}\" ${CMAKE_${language}_COMPILER_ARG1}")
      if(CMAKE_${language}_COMPILER_TARGET AND CMAKE_${language}_COMPILE_OPTIONS_TARGET)
        string(APPEND words " ${CMAKE_${language}_COMPILE_OPTIONS_TARGET}${CMAKE_${language}_COMPILER_TARGET}")
      endif()
      if(CMAKE_SYSROOT AND CMAKE_${language}_COMPILE_OPTIONS_SYSROOT)
        string(APPEND words " \"${CMAKE_${language}_COMPILE_OPTIONS_SYSROOT}${CMAKE_SYSROOT}\"")
      endif()
      if(CMAKE_${language}_COMPILER_EXTERNAL_TOOLCHAIN AND CMAKE_${language}_COMPILE_OPTIONS_EXTERNAL_TOOLCHAIN)
        set(toolchain "${CMAKE_${language}_COMPILER_EXTERNAL_TOOLCHAIN}")
        string(APPEND words " \"${CMAKE_${language}_COMPILE_OPTIONS_EXTERNAL_TOOLCHAIN}${toolchain}\"")
      endif()
      list(APPEND compilers "${variable}=${words}")
    endif()
  endforeach()
  if(CMAKE_CUDA_HOST_COMPILER)
    list(APPEND compilers "NVCC_CCBIN=${CMAKE_CUDA_HOST_COMPILER}")
  endif()
  if(CMAKE_CROSSCOMPILING AND CMAKE_OBJCOPY)
    list(APPEND compilers "OBJCOPY=${CMAKE_OBJCOPY}")
  endif()

  _kcache_plan_settings(${target} "${state}" settings)
  list(TRANSFORM settings PREPEND "--inherit=" OUTPUT_VARIABLE options)
  set(table)
  # Elsewhere, the folder may hold the kernels of other projects.
  cmake_path(IS_PREFIX CMAKE_BINARY_DIR "${out}" is_in_build_tree)
  cmake_path(IS_PREFIX CMAKE_SOURCE_DIR "${out}" is_in_sources)
  cmake_path(IS_PREFIX CMAKE_BINARY_DIR "${CMAKE_SOURCE_DIR}" build_tree_holds_sources)
  if(is_in_build_tree AND NOT (is_in_sources AND build_tree_holds_sources))
    list(APPEND options --remove-stale)
  endif()
  if(DEFINED ARG_LINK)
    list(APPEND options --link "${ARG_LINK}")
  endif()
  if(DEFINED ARG_EMBED)
    if(NOT CMAKE_C_COMPILER_LOADED)
      message(FATAL_ERROR "kcache_add_kernels: EMBED writes C, so add C to the project's languages")
    endif()
    list(APPEND options --embed "${state}/include/${ARG_EMBED}")
    set(table "${state}/include/${ARG_EMBED}.c" "${state}/include/${ARG_EMBED}.h")
  endif()

  # kcache leaves unchanged outputs untouched, so a stamp says when it last ran. It goes when they go.
  set(stamp "${out}/.${target}.stamp")
  set(runner ${target})
  if(DEFINED ARG_EMBED)
    set(runner ${target}_build)
  endif()
  add_custom_command(
    OUTPUT "${stamp}"
    BYPRODUCTS ${table}
    COMMAND "${CMAKE_COMMAND}" -E env ${compilers} "${KCACHE_EXECUTABLE}" build "${manifest}" --out "${out}"
            ${options} --depfile "${state}/reads.d" --depfile-target "${stamp}"
    # For Make, CMake adds each depfile to the earlier ones, and a source that is gone would then rebuild for ever.
    COMMAND "${CMAKE_COMMAND}" -E rm -f "${CMAKE_CURRENT_BINARY_DIR}/CMakeFiles/${runner}.dir/compiler_depend.internal"
    COMMAND "${CMAKE_COMMAND}" -E touch "${stamp}"
    DEPENDS "${manifest}" ${settings} ${ARG_DEPENDS}
    DEPFILE "${state}/reads.d"
    COMMENT "Building the kernels of ${target}"
    VERBATIM)

  if(DEFINED ARG_EMBED)
    add_custom_target(${runner} DEPENDS "${stamp}")
    add_library(${target} STATIC ${table})
    add_dependencies(${target} ${runner})
    _kcache_at_end("${CMAKE_SOURCE_DIR}" _kcache_pass_on_dependencies ${target} ${runner})
    target_include_directories(${target} PUBLIC "$<BUILD_INTERFACE:${state}/include>")
    set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  else()
    add_custom_target(${target} ALL DEPENDS "${stamp}")
  endif()
  set_target_properties(${target} PROPERTIES KCACHE_OUT "${out}")
endfunction()

# With EMBED, the kernels are built by a target of their own, which must also wait for add_dependencies(<target> ...).
function(_kcache_pass_on_dependencies target runner)
  get_target_property(earlier ${target} MANUALLY_ADDED_DEPENDENCIES)
  list(REMOVE_ITEM earlier ${runner})
  if(earlier)
    add_dependencies(${runner} ${earlier})
  endif()
endfunction()

cmake_policy(POP)
