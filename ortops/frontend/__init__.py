"""Text, chats and audio in; text out. What lies below knows only token ids."""
