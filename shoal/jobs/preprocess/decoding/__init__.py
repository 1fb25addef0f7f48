"""From the bytes of a photo to its pixels. Libraries decode; these modules notice lost data."""
