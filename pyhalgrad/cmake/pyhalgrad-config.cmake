# find_package(pyhalgrad) defines pyhalgrad_add_module. `pyhalgrad --cmake-dir` prints this folder.
if(CMAKE_VERSION VERSION_LESS 3.20)
    set(pyhalgrad_FOUND FALSE)
    set(pyhalgrad_NOT_FOUND_MESSAGE "pyhalgrad needs CMake 3.20 or newer")
    return()
endif()
cmake_policy(VERSION 3.20...3.31)
enable_language(C)

# Unless the project has chosen a Python, take the one that this package is installed in.
if(NOT Python_EXECUTABLE)
    get_filename_component(_pyhalgrad_root "${CMAKE_CURRENT_LIST_DIR}/../.." ABSOLUTE)
    if(Python3_EXECUTABLE)
        set(Python_EXECUTABLE "${Python3_EXECUTABLE}")
    elseif(_pyhalgrad_root MATCHES "^(.*)/lib(64)?/(python3\\.[0-9]+)/site-packages$")
        if(EXISTS "${CMAKE_MATCH_1}/bin/${CMAKE_MATCH_3}")
            set(Python_EXECUTABLE "${CMAKE_MATCH_1}/bin/${CMAKE_MATCH_3}")
        endif()
    elseif(NOT DEFINED ENV{VIRTUAL_ENV} AND EXISTS "${_pyhalgrad_root}/.venv/bin/python")
        set(Python_EXECUTABLE "${_pyhalgrad_root}/.venv/bin/python")
    endif()
endif()

include(CMakeFindDependencyMacro)
find_dependency(Python 3.11 COMPONENTS Interpreter Development.Module)
find_dependency(Threads)

execute_process(
    COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/launch.py" --help
    OUTPUT_QUIET ERROR_VARIABLE _pyhalgrad_error RESULT_VARIABLE _pyhalgrad_status)
if(NOT _pyhalgrad_status EQUAL 0)
    set(pyhalgrad_FOUND FALSE)
    string(CONCAT pyhalgrad_NOT_FOUND_MESSAGE
        "${Python_EXECUTABLE} cannot import pyhalgrad. Name the Python that has it with "
        "-DPython_EXECUTABLE=PATH.\n${_pyhalgrad_error}")
    return()
endif()

# pyhalgrad_add_module(<name> GENERATORS <file.py>... [PARAMS <name>=<value>...] [RELAX]
#                      [IMAGES <input>...] [SHAPES <input>=<AxB>...] [LEVELS <level>...]
#                      [DEPENDS <file>...])
#
# Adds the targets <name>, a Python extension, and <name>_static, a C library with <name>.h.
function(pyhalgrad_add_module name)
    set(lists GENERATORS PARAMS IMAGES SHAPES LEVELS DEPENDS)
    cmake_parse_arguments(PARSE_ARGV 1 arg "RELAX" "" "${lists}")
    set(here "pyhalgrad_add_module(${name})")
    # A misspelt keyword after a list would otherwise pass for one of that list's values.
    set(unknown ${arg_UNPARSED_ARGUMENTS})
    foreach(list IN LISTS lists)
        foreach(value IN LISTS arg_${list})
            get_filename_component(path "${value}" ABSOLUTE)
            if(NOT list STREQUAL "IMAGES" AND value MATCHES "^[A-Z][A-Z0-9_]*$" AND NOT EXISTS "${path}")
                list(APPEND unknown "${value}")
            endif()
        endforeach()
    endforeach()
    if(NOT "${unknown}" STREQUAL "")
        list(GET unknown 0 first)
        list(JOIN lists ", " known)
        message(FATAL_ERROR "${here}: unknown keyword ${first}; the keywords are ${known} and RELAX")
    endif()
    if(arg_KEYWORDS_MISSING_VALUES)
        message(FATAL_ERROR "${here}: ${arg_KEYWORDS_MISSING_VALUES} needs a value")
    endif()
    if(NOT name MATCHES "^[A-Za-z_][A-Za-z0-9_]*$")
        message(FATAL_ERROR "${here}: the name must be an identifier, in both C and Python")
    endif()
    if(NOT arg_GENERATORS)
        message(FATAL_ERROR "${here}: GENERATORS must list at least one Python file")
    endif()
    set(GENERATORS_form "\\.py$" "a .py file")
    set(PARAMS_form "^[A-Za-z_][A-Za-z0-9_]*=" "name=value")
    set(SHAPES_form "^[A-Za-z_][A-Za-z0-9_]*=[1-9][0-9]*(x[1-9][0-9]*)*$" "input=shape, as in kernel=5x5")
    set(LEVELS_form "^(host|avx512|avx2|sse41|baseline)$" "host, avx512, avx2, sse41 or baseline")
    foreach(list GENERATORS PARAMS SHAPES LEVELS)
        list(GET ${list}_form 0 pattern)
        list(GET ${list}_form 1 expected)
        foreach(value IN LISTS arg_${list})
            if(NOT value MATCHES "${pattern}")
                message(FATAL_ERROR "${here}: each of ${list} must be ${expected}, not '${value}'")
            endif()
        endforeach()
    endforeach()
    set(files "")
    foreach(file IN LISTS arg_GENERATORS)
        get_filename_component(file "${file}" ABSOLUTE)
        get_source_file_property(is_generated "${file}" GENERATED)
        if(NOT EXISTS "${file}" AND NOT is_generated)
            message(FATAL_ERROR "${here}: ${file} does not exist")
        endif()
        list(APPEND files "${file}")
    endforeach()
    if(NOT arg_LEVELS)
        set(arg_LEVELS host)
    endif()
    set(relax "")
    if(arg_RELAX)
        set(relax --relax)
    endif()

    set(folder "${CMAKE_CURRENT_BINARY_DIR}")
    set(work "${folder}/${name}.pyhalgrad")
    set(outputs "${work}/module.c" "${work}/programs.o" "${work}/library.o" "${folder}/${name}.h")
    add_custom_command(
        OUTPUT ${outputs}
        COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/launch.py"
            --cc "${CMAKE_C_COMPILER}" --work "${work}" --levels "${arg_LEVELS}"
            module "${name}" --folder "${folder}" --objcopy "${CMAKE_OBJCOPY}" ${relax}
            --generators ${files} --params ${arg_PARAMS} --shapes ${arg_SHAPES}
            --images ${arg_IMAGES}
        DEPENDS ${files} ${arg_DEPENDS}
        DEPFILE "${work}/imports.d"
        COMMENT "Differentiating, scheduling and compiling ${name}"
        VERBATIM)
    # Both libraries wait for this target, or a parallel build would run the command twice.
    add_custom_target(${name}_kernels DEPENDS ${outputs})

    Python_add_library(${name} MODULE WITH_SOABI "${work}/module.c" "${work}/programs.o")
    target_link_libraries(${name} PRIVATE Threads::Threads -lm ${CMAKE_DL_LIBS})

    add_library(${name}_static STATIC "${work}/library.o")
    set_target_properties(${name}_static PROPERTIES OUTPUT_NAME ${name} LINKER_LANGUAGE C)
    target_include_directories(${name}_static INTERFACE "$<BUILD_INTERFACE:${folder}>")
    target_link_libraries(${name}_static INTERFACE Threads::Threads -lm ${CMAKE_DL_LIBS})

    add_dependencies(${name} ${name}_kernels)
    add_dependencies(${name}_static ${name}_kernels)
endfunction()
