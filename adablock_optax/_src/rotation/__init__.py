"""A shared rotation: any optimizer, run in the eigenbases of each matrix's gradients."""
