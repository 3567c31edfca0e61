"""Other tools' files, which hold plain numbers under those tools' names."""
