"""The operations that plans are made of. Each says which tasks it has, and what they read and write."""
