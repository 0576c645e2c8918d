"""The parts of `diff`: what one bundle has lost, why its logits differ, and how that is shown."""
