"""From long recordings, with or without a loose transcript, to training utterances."""
