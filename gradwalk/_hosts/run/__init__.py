"""`gradwalk run`: one watch in each process of a program, and one report for all."""
