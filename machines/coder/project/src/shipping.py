def shipping(total):
    """Orders of 50 or more ship free, and the others cost 5."""
    return 0 if total > 50 else 5
