fedveil.written(1798777083868);
