"""How each leaf splits into blocks. Choosers pick rules, and a rule gives a leaf its layout."""
