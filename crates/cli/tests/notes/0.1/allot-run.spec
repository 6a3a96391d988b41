
/
templatethumbsô€€€ "
./thumb
-v(°êrack=r1 
(0