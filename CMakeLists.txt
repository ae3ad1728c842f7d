cmake_minimum_required(VERSION 3.28)
project(ortops LANGUAGES CXX)

# Both settings come from the environment; docs/install.md describes them.
set(with_cuda ON)
if(NOT "$ENV{ORTOPS_CUDA}" STREQUAL "")
  set(with_cuda "$ENV{ORTOPS_CUDA}")
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

set(src ${PROJECT_SOURCE_DIR}/ortops_src)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${src}/ops/*.cc ${src}/ort/*.cc)
if(with_cuda)
  include(tools/cuda.cmake)
  file(GLOB_RECURSE device_sources CONFIGURE_DEPENDS ${src}/*.cu)
else()
  set(device_sources ${src}/core/no_cuda.cc)
endif()

add_library(ortops SHARED ${src}/core/op.cc ${sources} ${device_sources})
target_include_directories(ortops PUBLIC ${src})
target_compile_definitions(ortops PUBLIC ORTOPS_WITH_CUDA=$<BOOL:${with_cuda}>)
# Without traps, loops that choose between two floats can be vectorised.
target_compile_options(ortops PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -fno-trapping-math>)
# nodelete: ORT closes the library with its SessionOptions, while sessions still point into it.
target_link_options(ortops PRIVATE LINKER:--version-script=${src}/exports.map LINKER:-z,nodelete LINKER:-z,defs)
target_link_libraries(ortops PRIVATE ${CMAKE_DL_LIBS})
if(with_cuda)
  target_include_directories(ortops SYSTEM PRIVATE ${CUBLAS_INCLUDE_DIR})
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
  set_source_files_properties(${src}/core/cuda/platform.cu PROPERTIES
                              COMPILE_DEFINITIONS "ORTOPS_ARCHITECTURES=\"${architectures}\"")
endif()

pybind11_add_module(_C NO_EXTRAS ${src}/python/module.cc)
target_link_libraries(_C PRIVATE ortops)
set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN")

install(TARGETS ortops _C LIBRARY DESTINATION ortops)
