"""Try a model before it trains, for the mistakes that would make its score mean nothing."""
