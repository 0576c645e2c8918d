"""Long work: a text of any length into a sound file and its subtitles, in a way that resumes."""
