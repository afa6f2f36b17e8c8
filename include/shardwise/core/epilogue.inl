// Closes each header that users include, and gives them back their own warnings.
#pragma GCC diagnostic pop
