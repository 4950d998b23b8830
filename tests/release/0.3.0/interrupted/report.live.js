fedveil.written(1798777063040);
