# cmake -S apps/cmake_module -B build/example -Dpyhalgrad_DIR="$(pyhalgrad --cmake-dir)"
# cmake --build build/example
cmake_minimum_required(VERSION 3.20)
project(my_filters LANGUAGES C)

find_package(pyhalgrad REQUIRED)
pyhalgrad_add_module(my_filters GENERATORS my_filters.py)

add_executable(fit_vignette fit_vignette.c)
target_link_libraries(fit_vignette PRIVATE my_filters_static)
