cmake_minimum_required(VERSION 3.18)
project(octavo LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)  # so that the next build looks again
  message(WARNING "No C++ compiler was found, so Octavo will run on its slow reference kernels.")
  return()
endif()
enable_language(CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
include(engine/kernels/native/instruction_sets.cmake)

nanobind_add_module(_native NOMINSIZE engine/kernels/native/module.cpp engine/kernels/native/team.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)
foreach(name IN LISTS OCTAVO_INSTRUCTION_SETS)
  octavo_add_kernels(_native ${name} ${OCTAVO_FLAGS_${name}})
endforeach()
install(TARGETS _native LIBRARY DESTINATION engine/kernels)
