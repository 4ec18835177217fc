"""`tilewright explain`: a problem's plan, in words or as a picture."""
