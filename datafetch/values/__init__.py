"""Walk, summarise and copy nested values. Nothing here imports torch or PIL before the user has."""
