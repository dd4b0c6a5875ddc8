"""What the commands print for people: columns and paragraphs of styled text."""
