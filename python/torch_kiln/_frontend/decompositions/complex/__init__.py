"""What kiln-opt lacks for complex tensors, which it computes as pairs of real ones."""
