"""The autoregressive teacher: loading it, its search, distillation and trimming."""
