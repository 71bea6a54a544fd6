"""What `become_gang()` turns a ClearML task into: `gang launch`, on workers that it gathers itself."""
