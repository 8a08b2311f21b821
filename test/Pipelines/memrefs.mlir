// RUN: kiln-opt --verify-diagnostics --kiln-cpu-pipeline %s -o /dev/null
// RUN: kiln-opt --verify-diagnostics --kiln-gpu-pipeline %s -o /dev/null

func.func @forward(%x: memref<2xf32>) {
  // expected-error @below {{cannot compile linalg on memrefs}}
  linalg.add ins(%x, %x : memref<2xf32>, memref<2xf32>) outs(%x : memref<2xf32>)
  return
}
