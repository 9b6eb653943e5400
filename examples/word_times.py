"""Print each word of some audio files with its time: word_times.py MODEL AUDIO..."""

import sys

import asrkit

model, *audio_files = sys.argv[1:]
for result in asrkit.load(model).transcribe(audio_files):
    print(f"{result.id}: {result.text}")
    for word in result.words:
        print(f"  {word.start:6.2f} to {word.end:6.2f} s  {word.confidence:4.0%}  {word.word}")
