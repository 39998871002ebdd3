"""What an update costs: its time, its compilation, its memory and its traffic between devices."""
