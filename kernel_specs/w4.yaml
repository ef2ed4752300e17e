# yaml-language-server: $schema=spec.schema.json
# 4-bit weights, with what `quackc init --model` asks for. w4.tuning.json holds an H100's winners for w4.shapes.txt.
name: w4
arch: [sm_90a]

x-int4: &int4 {family: gemm, dtype: bf16, b_dtype: int4}
x-f16: &f16 {family: gemm, dtype: f16, b_dtype: int4}
x-mxfp4: &mxfp4 {family: gemm, dtype: bf16, b_dtype: mxfp4}
x-up: &up {varlen: m, gather: true}

kernels:
  # compressed-tensors, GPTQ and AWQ in groups of 128.
  - {<<: *int4, epilogue: [none, swiglu], more_schedules: true}
  - {<<: *f16, zero_points: [false, true], epilogue: [none, swiglu], more_schedules: true}
  - {<<: *f16, epilogue: bias, more_schedules: true}
  - {<<: *int4, epilogue: bias}
  - {<<: *f16, zero_points: [false, true], epilogue: bias}
  - {<<: *int4, zero_points: true, epilogue: [none, swiglu]}
  # The other groups and formats.
  - {<<: *int4, group_size: [32, 64, channel]}
  - {<<: *f16, group_size: 32, zero_points: true}
  - {<<: *mxfp4}
  - {family: gemm, dtype: bf16, b_dtype: nvfp4, epilogue: [none, swiglu]}
  # gpt-oss's experts.
  - {<<: *mxfp4, varlen: m, epilogue: [none, bias], more_schedules: true}
  - {<<: [*mxfp4, *up], more_schedules: true}
  - {<<: [*mxfp4, *up], epilogue: bias}
  - {<<: [*mxfp4, *up], epilogue: bias_swiglu_oai, gate_layout: interleaved, more_schedules: true}
