# tkd tune first.onnx --out out
# tkd tune second.onnx --out det --name det
# cmake -S examples/native -B build/examples -DMODEL="$PWD/out" -DDETECTOR="$PWD/det"
# cmake --build build/examples
cmake_minimum_required(VERSION 3.10)
project(tkd_examples C CXX)

set(MODEL "" CACHE PATH "The folder with libmodel.so and model.h")
set(DETECTOR "" CACHE PATH "The folder with libdet.so and det.h, for the C++ example")

function(import_network name folder)
    if(NOT EXISTS "${folder}/lib${name}.so")
        message(FATAL_ERROR "'${folder}' has no lib${name}.so; give the --out of tkd tune, as the top of this file shows")
    endif()
    add_library(${name} SHARED IMPORTED)
    set_target_properties(${name} PROPERTIES
        IMPORTED_LOCATION "${folder}/lib${name}.so" INTERFACE_INCLUDE_DIRECTORIES "${folder}")
endfunction()

import_network(model "${MODEL}")
add_executable(run run.c)
target_link_libraries(run model)

if(DETECTOR)
    import_network(det "${DETECTOR}")
    find_package(Threads REQUIRED)
    add_executable(together together.cpp)
    target_compile_features(together PRIVATE cxx_std_17)
    target_link_libraries(together model det Threads::Threads)
endif()
