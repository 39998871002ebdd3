"""Solvers: they compute `clip((sqrt(V̂) + eps I)⁻¹) m` on arrays, and know nothing of pytrees or Optax."""
