fedveil.written(1798777094895);
