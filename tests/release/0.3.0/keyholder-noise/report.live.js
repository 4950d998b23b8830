fedveil.written(1798777078308);
