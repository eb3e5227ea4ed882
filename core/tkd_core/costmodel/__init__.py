"""What host and agent both know of a cost model: its file, its accuracy, and the samplers that use its scores."""
