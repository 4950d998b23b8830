fedveil.written(1798777081521);
