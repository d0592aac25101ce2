"""A user's data, from files, folders or the Hub to batches. Nothing here holds a whole data set in memory."""
