"""Other trainers' configs, translated into ours. Only loading and the readers of their weights come here."""
