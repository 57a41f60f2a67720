"""One public function for each subcommand."""
