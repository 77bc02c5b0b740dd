"""What makes two computations the same: the encoding that is hashed, and fingerprints of users' functions."""
