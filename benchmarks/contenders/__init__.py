"""One module per library. Each public function builds a `Trial`, inside that contender's own process."""
