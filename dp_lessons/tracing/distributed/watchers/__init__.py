"""What runs inside a rank and writes its log. Nothing here judges, or makes a collective."""
