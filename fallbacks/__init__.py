"""What happens to the work that the GPU cannot take: placement, plans and their execution."""
