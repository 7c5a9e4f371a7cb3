"""What a record says that a build depended on: names that hold in any checkout, facts, and checking them."""
