"""Recognition with a trained model: decoding, alignment and tuning."""
