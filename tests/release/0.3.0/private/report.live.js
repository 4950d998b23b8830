fedveil.written(1798777068462);
