// RUN: kiln-opt %s | FileCheck %s

// The text names no torch type, so only the cast can load that dialect.
// CHECK: torch_c.from_i64
func.func @forward(%x: i64) -> i64 {
  %0 = torch_c.from_i64 %x
  %1 = torch_c.to_i64 %0
  return %1 : i64
}
