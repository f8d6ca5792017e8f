{
  description = "infer-ops: inference kernels in Triton and Gluon";

  # .github/workflows/ci.yml names the same release.
  inputs.kernel-builder.url = "github:huggingface/kernels/v0.19.3";

  outputs =
    { self, kernel-builder }:
    kernel-builder.lib.genKernelFlakeOutputs {
      inherit self;
      path = ./.;
      # pytest imports every test module before it selects the kernels_ci set.
      pythonCheckInputs =
        ps: with ps; [
          hypothesis
          numpy
          scipy
          transformers
        ];
    };
}
