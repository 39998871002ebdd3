"""Language models: `adablock_muon` against tuned Muon."""
