cmake_minimum_required(VERSION 3.20...3.31)
project(pyhalgrad LANGUAGES C)

set(PYHALGRAD_PREBUILD
    "local_laplacian;bilateral_grid;gaussian_blur;bilateral_slice;ssim_map;bilateral_filter;warp"
    CACHE STRING "The filters to compile now; others compile on first use")
set(PYHALGRAD_LEVELS "host"
    CACHE STRING "The instruction sets to compile for: host, avx512, avx2, sse41, baseline")

if(PROJECT_SOURCE_DIR STREQUAL PROJECT_BINARY_DIR)
    message(FATAL_ERROR "Build in a folder of its own: cmake -S . -B build")
endif()
if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
endif()

if(NOT Python_EXECUTABLE AND NOT DEFINED ENV{VIRTUAL_ENV} AND EXISTS "${PROJECT_SOURCE_DIR}/.venv/bin/python")
    set(Python_EXECUTABLE "${PROJECT_SOURCE_DIR}/.venv/bin/python")
endif()
find_package(Python 3.11...<3.14 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

execute_process(
    COMMAND "${Python_EXECUTABLE}" -P -c
        "import array_api_compat, flatbuffers, halide, llvmlite, numpy, platformdirs, scipy, tqdm; print(halide.install_dir(), end='')"
    OUTPUT_VARIABLE halide_folder ERROR_VARIABLE error RESULT_VARIABLE status)
if(NOT status EQUAL 0)
    message(FATAL_ERROR
        "${Python_EXECUTABLE} lacks a package that the build needs:\n${error}\n"
        "Install them with\n"
        "  ${Python_EXECUTABLE} -m pip install halide==21.0.0 llvmlite numpy scipy flatbuffers platformdirs tqdm array-api-compat\n"
        "or choose another Python with -DPython_EXECUTABLE=PATH.")
endif()

# The build folder holds a whole importable package: the compiler runs from there.
set(package "${PROJECT_BINARY_DIR}/pyhalgrad")
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}"
    pyhalgrad/*.py pyhalgrad/*.c pyhalgrad/*.h pyhalgrad/*.cmake generators/*.py)
set(copies "")
foreach(source IN LISTS sources)
    string(REGEX REPLACE "^pyhalgrad/(.*)" "\\1" name "${source}")
    configure_file("${source}" "${package}/${name}" COPYONLY)
    list(APPEND copies "${package}/${name}")
endforeach()
foreach(copy IN LISTS PYHALGRAD_COPIES)
    if(NOT copy IN_LIST copies)
        file(REMOVE "${copy}")
    endif()
endforeach()
set(PYHALGRAD_COPIES "${copies}" CACHE INTERNAL "")

add_custom_command(
    OUTPUT halide_runtime.o
    COMMAND "${Python_EXECUTABLE}" -P "${package}/building/halide_runtime.py" halide_runtime.o
    DEPENDS "${package}/building/halide_runtime.py"
    VERBATIM)
file(GLOB native_sources CONFIGURE_DEPENDS pyhalgrad/native/*.c)
list(FILTER native_sources EXCLUDE REGEX "/device\\.c$") # It is compiled on first use of a GPU.
Python_add_library(_native MODULE WITH_SOABI ${native_sources} "${PROJECT_BINARY_DIR}/halide_runtime.o")
target_include_directories(_native SYSTEM PRIVATE "${halide_folder}/include")
target_link_libraries(_native PRIVATE Threads::Threads m ${CMAKE_DL_LIBS})
# Every kernel links against this library. The fixed name resolves to the copy already loaded,
# wherever it is installed; -Bsymbolic keeps any other Halide runtime in the process apart.
target_link_options(_native PRIVATE "LINKER:-soname,pyhalgrad_native" "LINKER:-Bsymbolic")

add_custom_command(
    OUTPUT programs.o
    COMMAND "${Python_EXECUTABLE}" "${package}/cmake/launch.py"
        --cc "${CMAKE_C_COMPILER}" --work "${PROJECT_BINARY_DIR}/kernels" --levels "${PYHALGRAD_LEVELS}"
        filters --output programs.o ${PYHALGRAD_PREBUILD}
    DEPENDS _native ${copies}
    COMMENT "Differentiating, scheduling and compiling the filters"
    USES_TERMINAL VERBATIM)
Python_add_library(_kernels MODULE WITH_SOABI pyhalgrad/building/kernels.c "${PROJECT_BINARY_DIR}/programs.o")
target_link_options(_kernels PRIVATE "LINKER:--no-as-needed" "$<TARGET_FILE:_native>")
target_link_libraries(_kernels PRIVATE m)

set_target_properties(_native _kernels PROPERTIES LIBRARY_OUTPUT_DIRECTORY "$<1:${package}>")
if(SKBUILD)
    install(TARGETS _native _kernels DESTINATION pyhalgrad)
else()
    install(DIRECTORY "${package}" DESTINATION . PATTERN __pycache__ EXCLUDE)
endif()
