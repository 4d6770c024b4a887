# Every instruction set of the target's architecture, whatever the build machine has. dispatch.h chooses among them.
set(OCTAVO_FLAGS_portable "")
set(OCTAVO_FLAGS_neon -DOCTAVO_NEON)
set(OCTAVO_FLAGS_neondot -DOCTAVO_NEON -march=armv8.2-a+dotprod)
set(OCTAVO_FLAGS_avx2 -DOCTAVO_AVX2 -mavx2 -mfma -mf16c)
set(OCTAVO_FLAGS_avx512 -DOCTAVO_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
set(OCTAVO_FLAGS_avx512vnni ${OCTAVO_FLAGS_avx512} -DOCTAVO_VNNI -mavx512vnni)
set(OCTAVO_FLAGS_avx512bf16 ${OCTAVO_FLAGS_avx512vnni} -DOCTAVO_BF16 -mavx512bf16)

set(OCTAVO_INSTRUCTION_SETS portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND OCTAVO_INSTRUCTION_SETS avx2 avx512 avx512vnni avx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  list(APPEND OCTAVO_INSTRUCTION_SETS neon neondot)
endif()

# Compiles the kernels for one instruction set, with the flags that follow its name, and links them into `target`.
function(octavo_add_kernels target name)
  add_library(${name} OBJECT ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/kernels.cpp)
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_features(${name} PUBLIC cxx_std_17)
  target_compile_options(${name} PRIVATE -O2 -ffp-contract=off -fno-math-errno -DOCTAVO_ISA=${name} ${ARGN})
  target_link_libraries(${target} PRIVATE ${name})
endfunction()
