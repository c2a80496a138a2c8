# A stand-alone project. docs/cpp.md says how to build and run it.
cmake_minimum_required(VERSION 3.22)
project(CupolaExample LANGUAGES CXX)

find_package(Cupola 0.1 REQUIRED OPTIONAL_COMPONENTS TorchScript)

add_executable(example example.cpp)
target_link_libraries(example PRIVATE Cupola::cupola)

if(Cupola_TorchScript_FOUND)
  add_executable(run_torchscript run_torchscript.cpp)
  target_link_libraries(run_torchscript PRIVATE Cupola::cupola)
endif()
